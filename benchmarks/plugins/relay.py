"""A slow link: a relay on loopback that holds every byte back for a fixed time, each way.

    relay.py SOCKET PORT SECONDS [MBIT]

Each connection carries at most MBIT megabits a second in each direction.
"""

import asyncio
import math
import socket
import sys
import time


async def _pipe(reader, writer, delay, mbit):
    held = asyncio.Queue()

    async def deliver():
        while (item := await held.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
        writer.close()

    sender, free = asyncio.create_task(deliver()), 0.0
    while chunk := await reader.read(1 << 20):
        free = max(free, time.monotonic()) + 8e-6 * len(chunk) / mbit
        held.put_nowait((free + delay, chunk))
    held.put_nowait((0, b""))
    await sender


async def main(listener, port, delay, mbit=math.inf):
    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        for end in (writer, far_writer):
            end.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pipes = _pipe(reader, far_writer, delay, mbit), _pipe(far_reader, writer, delay, mbit)
        await asyncio.gather(*pipes, return_exceptions=True)

    await (await asyncio.start_server(join, sock=listener, limit=1 << 20)).serve_forever()


if __name__ == "__main__":
    listener, port = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    asyncio.run(main(listener, port, *map(float, sys.argv[3:])))
