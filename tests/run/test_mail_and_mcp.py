"""A real SMTP server and a real MCP server. Neither needs a policy."""

from aiosmtpd.controller import Controller

from tests.run.both_ways import both_ways
from tests.run.test_http import by_run
from tests.support.servers import reserved_port


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        if b"spam" in envelope.content and "spam" not in self:
            self.append("spam")
            return "451 try again"
        self.extend(envelope.rcpt_tos)
        return "250 OK"

    def take(self):
        taken, self[:] = self[:], []
        return taken


def test_mail_that_a_retry_sends_again(tmp_path):
    app = """
        import smtplib, sys
        from email.message import EmailMessage
        from email.utils import make_msgid
        from tests.run.shop import attempts
        def send(to, text="SECRET"):
            message = EmailMessage()
            message["To"], message["From"] = to, "shop@example.com"
            message["Message-ID"] = make_msgid(domain="example.com")
            message.set_content(text)
            message.add_attachment(b"bill", maintype="application", subtype="pdf")
            with smtplib.SMTP("127.0.0.1", int(sys.argv[1]), "localhost") as server:
                try:
                    return server.send_message(message)
                except smtplib.SMTPDataError as error:
                    return error
        attempts("twice", lambda: send("ann@example.com"), lambda: send("ann@example.com"))
        attempts("two", lambda: (send("bo@example.com"), send("cy@example.com")))
        attempts("refused", *[lambda: send("di@example.com", "spam")] * 2)
    """
    server = Controller(inbox := Inbox(), "127.0.0.1", reserved_port(), server_hostname="localhost")
    server.start()
    try:
        outcome = both_ways(tmp_path, app, server.port, world=inbox.take)
    finally:
        server.stop()
    assert [each[:2] for each in outcome.world] == ["an", "an", "bo", "cy", "sp", "di"]
    assert by_run(outcome) == {"twice": ["repeated_effect"]}
    assert "SECRET" not in (recorded := outcome.record.read_text()) and "@" not in recorded


SERVER = """
try:
    from mcp.server import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
from mcp.types import ToolAnnotations
server = MCPServer("shop", log_level="ERROR")
for name, hints in {
    "charge": {"readOnlyHint": False, "idempotentHint": False},
    "save": {"readOnlyHint": False, "idempotentHint": True},
    "search": {"readOnlyHint": True},
    "book": {},
    "mystery": {},
}.items():
    def tool(order: int) -> int:
        return order
    server.add_tool(tool, name, annotations=ToolAnnotations(**hints))
server.run()
"""


def test_mcp_tools_by_their_hints_and_by_the_policy(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    app = """
        import asyncio, os, sys
        from mcp import ClientSession, StdioServerParameters, stdio_client
        from tests.run.shop import attempt
        async def main():
            start = {"command": sys.executable, "args": ["server.py"], "env": dict(os.environ)}
            server = StdioServerParameters(**start)
            async with stdio_client(server) as streams, ClientSession(*streams) as session:
                await session.initialize()
                for tool in ("charge", "save", "search", "book", "mystery"):
                    with attempt(tool) as first:
                        print((await session.call_tool(tool, {"order": 7})).content)
                    with attempt(tool, first, fails=False):
                        await session.call_tool(tool, arguments={"order": 7})
        asyncio.run(main())
    """
    outcome = both_ways(tmp_path, app, policy='[[effect]]\ncall = "mcp shop/b*"')
    assert by_run(outcome) == {"charge": ["repeated_effect"], "book": ["repeated_effect"]}
    assert outcome.said.count("call = ") == 1 and 'call = "mcp shop/mystery"' in outcome.said
