"""Passing an analyst's request to the gateway on loopback, under the name in their certificate.

Only the body is passed on, so no header of the analyst's can stand for the hub's.
"""

import asyncio
from collections import defaultdict
from pathlib import Path

import aiohttp
from aiohttp import web

from ...core.errors import CosiloError
from ...silos import messages as m
from .control import Contact

GATEWAY_FILE = "gateway.json"
ANALYST_HEADER, SECRET_HEADER = "Cosilo-Analyst", "Cosilo-Secret"
MAX_OPEN_REQUESTS = 32  # of one analyst
_NO_LIMIT = aiohttp.ClientTimeout()


class Relay:
    def __init__(self, folder: Path) -> None:
        self._file = folder / GATEWAY_FILE
        self._open: defaultdict[str, list[asyncio.Transport]] = defaultdict(list)

    def cut(self, analyst: str) -> None:
        for connection in [*self._open.get(analyst, ())]:
            connection.abort()

    async def pass_on(self, request: web.Request, analyst: str) -> web.StreamResponse:
        if len(open := self._open[analyst]) >= MAX_OPEN_REQUESTS:
            raise CosiloError(f"An analyst has at most {MAX_OPEN_REQUESTS} requests open. Wait.")
        if request.content_length is None or request.content_length > m.MAX_MESSAGE_BYTES:
            raise CosiloError(f"A request states its size, of at most {m.MAX_MESSAGE_BYTES:,}.")
        if (gateway := Contact.read(self._file)) is None or request.transport is None:
            raise web.HTTPServiceUnavailable
        url = f"http://127.0.0.1:{gateway.port}/{request.match_info['command']}"
        headers = {ANALYST_HEADER: analyst, SECRET_HEADER: gateway.secret}
        response = web.StreamResponse()
        open.append(connection := request.transport)
        try:
            body = await request.content.read()
            async with aiohttp.request(
                "POST", url, data=body, headers=headers, timeout=_NO_LIMIT
            ) as answer:
                response.set_status(answer.status)
                response.content_length = answer.content_length
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
        except aiohttp.ClientError:
            if not response.prepared:
                raise web.HTTPServiceUnavailable from None
            connection.abort()  # or a part of an answer would pass for the whole
        finally:
            open.remove(connection)
        return response
