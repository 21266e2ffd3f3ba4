"""Elasticsearch or OpenSearch, through the bulk API, as ECS."""

import re
from collections.abc import Sequence

from monitor.config import values
from monitor.config.table import Table
from monitor.present.formats.common import PRODUCT, Report, json_line
from monitor.present.formats.ecs import ecs_line
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import BatchResult, Feed, TryAgain, split_batch

# Left to guess, the server makes a field a date because its first value looks like one (a run
# named 2027-01-31), and then refuses every alert in which it does not.
MAPPINGS = {
    "date_detection": False,
    "dynamic_templates": [
        {
            "names": {
                "match_mapping_type": "string",
                "mapping": {"type": "keyword", "ignore_above": 1024},
            }
        }
    ],
    "properties": {
        "@timestamp": {"type": "date"},
        "message": {"type": "text"},
        PRODUCT: {"properties": {"evidence": {"type": "text", "index": False}}},
    },
}
_DOCUMENT_FAULTS = ("mapper_parsing_exception", "document_parsing_exception")


class Elasticsearch(Feed):
    def __init__(self, table: Table) -> None:
        base = table.need("url", transport.public_url).rstrip("/")
        self._index_url = f"{base}/{table.get('index', _index_name, f'{PRODUCT}-alerts')}"
        headers = transport.basic_auth(table)
        if api_key := table.secret("api_key", transport.header_value):
            if headers:
                raise ValueError("takes a password or an API key, not both")
            headers = {"Authorization": f"ApiKey {api_key}"}
        self._http = transport.Http(table, headers)

    def send(self, reports: Sequence[Report]) -> BatchResult:
        self._make_index()
        body = "".join(
            f"{json_line({'create': {'_id': report.id}})}\n{ecs_line(report)}\n"
            for report in reports
        )
        headers = {"Content-Type": "application/x-ndjson"}
        url = f"{self._index_url}/_bulk"
        response = self._http.request("POST", url, content=body, headers=headers)
        if response.status_code == 413:
            return split_batch(self, reports, transport.describe(response))
        try:
            results = [item["create"] for item in transport.json_object(response)["items"]]
            statuses = [result["status"] for result in results]
        except (KeyError, TypeError):
            raise transport.retry(response) from None
        if response.status_code != 200 or len(results) != len(reports):
            raise transport.retry(response)
        rejected, unsent, retry = [], [], None
        for report, status, result in zip(reports, statuses, results, strict=True):
            if status in (200, 201, 409):  # 409: stored by an earlier attempt
                continue
            reason = f"status {status} {json_line(result.get('error'))}"
            if status == 400 and _is_the_documents_fault(result.get("error")):
                rejected.append((report, reason))
            else:
                unsent.append(report)
                retry = TryAgain(reason, transport.retry_after(response))
        return BatchResult(rejected, unsent, retry)

    def _make_index(self) -> None:
        """Is called before each batch, since an index can be deleted while the relay runs."""
        if self._http.request("HEAD", self._index_url).status_code != 404:
            return
        body = json_line({"mappings": MAPPINGS})
        response = self._http.request("PUT", self._index_url, content=body)
        # A 400 means that it exists by now, or is to be a data stream. A 403 means that someone
        # else must make it.
        if response.status_code not in (200, 400, 403):
            raise transport.retry(response)


def _is_the_documents_fault(error: object) -> bool:
    """A closed index, a shard limit, an alias with no write index and a missing pipeline are
    400s too. Each ends when the server is mended, so whatever is not known here waits."""
    if not isinstance(error, dict):
        return False
    reason = json_line(error)
    if "Limit of total fields" in reason:  # the index is full of others' fields
        return False
    return error.get("type") in _DOCUMENT_FAULTS or "immense term" in reason


def _index_name(value: object) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,254}", name := values.text(value)):
        raise ValueError("must be lower-case letters, digits, dots, dashes and underscores")
    return name
