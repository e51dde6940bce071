"""A real mail server and a webhook, on loopback."""

import email
import email.policy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller
from deployment import free_port


class Inbox:
    def __init__(self):
        self.mails, self.hooks = [], (hooks := [])

        class Hook(BaseHTTPRequestHandler):
            def do_POST(self):
                hooks.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
                self.send_response_only(200)
                self.end_headers()

        web = ThreadingHTTPServer(("127.0.0.1", 0), Hook)
        threading.Thread(target=web.serve_forever, daemon=True).start()
        Controller(self, "127.0.0.1", port := free_port(), server_hostname="localhost").start()
        mail = f"mailto://127.0.0.1:{port}?from=cosilo@example.invalid&to=ops@example.invalid"
        self.urls = f"{mail} json://127.0.0.1:{web.server_port}/hook"

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append(f"{mail['Subject']}\n{mail.get_body().get_content()}")
        return "250 OK"
