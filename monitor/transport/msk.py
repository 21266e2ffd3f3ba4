"""Amazon MSK's IAM login: SASL/OAUTHBEARER, with a token that AWS's signer makes."""

import time
from functools import lru_cache
from typing import Any

from monitor.errors import UserError

_REUSE_SECONDS = 60  # a token lasts 15 minutes, and some clients last a moment


def iam_options(region: str) -> dict[str, Any]:
    """Raises UserError at once if there are no credentials, since a client would only time out."""

    def token(_config: str = "") -> tuple[str, float]:
        return _sign(region, int(time.time() // _REUSE_SECONDS))

    token()
    return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": token}


@lru_cache(maxsize=1)
def _sign(region: str, _period: int) -> tuple[str, float]:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise UserError("msk_region needs AWS's signer: install the extra `msk`") from None
    try:
        token, expires_ms = MSKAuthTokenProvider.generate_auth_token(region)
    except AttributeError:  # The signer raises this when it finds no credentials.
        raise UserError("cannot log in to MSK: no AWS credentials were found") from None
    except Exception as error:
        raise UserError(f"cannot log in to MSK: {error}") from None
    return token, expires_ms / 1000
