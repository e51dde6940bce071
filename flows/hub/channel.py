"""Messages between the coordinator's own processes, on a loopback socket.

A total can be hundreds of megabytes, so it is read straight into its arrays.
"""

import asyncio
import socket
from collections.abc import Iterable

from ...silos.messages import LENGTH


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._loop = connection, asyncio.get_running_loop()

    async def send(self, message: bytes, after: Iterable[memoryview] = ()) -> None:
        await self._loop.sock_sendall(self.socket, LENGTH.pack(len(message)) + message)
        for buffer in after:
            await self._loop.sock_sendall(self.socket, buffer)

    async def fill(self, room: memoryview) -> None:
        while room:
            try:
                count = self.socket.recv_into(room)
            except BlockingIOError:
                count = await self._loop.sock_recv_into(self.socket, room)
            if not count:
                raise ConnectionResetError
            room = room[count:]

    async def receive(self, limit: int = 2**32) -> bytearray:
        await self.fill(memoryview(head := bytearray(LENGTH.size)))
        if (length := LENGTH.unpack(head)[0]) > limit:
            raise ConnectionResetError
        await self.fill(memoryview(message := bytearray(length)))
        return message
