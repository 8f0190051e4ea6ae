"""Part of the soak: servers that share a small folder, are killed, and find its files damaged."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import httpx

from support.servers import server

LIMIT_BYTES = 12 * 10**6
SECONDS_BETWEEN_KILLS = (2, 8)

# Runs clients against a URL until it is cancelled.
Crowd = Callable[[str], Awaitable[None]]


def folder_bytes(folder: Path) -> int:
    """A file may be replaced by another while they are counted, so one that is gone is left out."""
    sizes = {}
    for path in folder.glob("leadout-pages/*"):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    return sum(size for path, size in sizes.items() if path.exists())


def damage(folder: Path, rng: random.Random) -> None:
    """No kind of damage makes a file longer, which would be a fault of ours against the limit."""
    paths = sorted(folder.glob("*/" + "?" * 32))
    with suppress(FileNotFoundError, IndexError, ValueError):
        path, other = rng.choice(paths), rng.choice(paths).read_bytes()
        with path.open("r+b") as file:
            size = len(file.read())
            match rng.choice(["flip", "cut", "swap", "remove"]):
                case "flip":
                    file.seek(rng.randrange(size))
                    file.write(rng.randbytes(1))
                case "cut":
                    file.truncate(rng.randrange(size))
                case "swap":
                    file.seek(0)
                    file.write(other[:size])
                case "remove":
                    path.unlink()


def run(
    model: Path, flags: list[str], work: Path, crowd: Crowd, kills: int, seed: int
) -> tuple[Counter[str], list[str]]:
    """One server lives throughout. Beside it, another is killed and started again."""
    rng, folder, figures, faults = random.Random(seed), work / "cache", Counter[str](), []
    flags = [*flags, f"--kv-cache-dir={folder}", f"--kv-cache-dir-bytes={LIMIT_BYTES}"]

    async def vandalise() -> None:
        while True:
            await asyncio.sleep(0.2)
            damage(folder, rng)
            figures["files damaged"] += 1
            figures["most bytes"] = max(figures["most bytes"], folder_bytes(folder))

    async def until_the_kill(urls: list[str], kill: Callable[[], None]) -> None:
        tasks = [asyncio.ensure_future(each) for each in (vandalise(), *map(crowd, urls))]
        done, _ = await asyncio.wait(tasks, timeout=rng.uniform(*SECONDS_BETWEEN_KILLS))
        faults.extend(f"a client failed: {task.exception()!r}" for task in done)
        async with httpx.AsyncClient(trust_env=False) as http:
            status = (await http.get(f"{urls[1]}/page/status")).json()
        figures["tokens from the disk after a start"] += status["prefix_disk_hit_tokens"]
        kill()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    logs = [work / f"disk-{number}.log" for number in range(kills + 1)]
    with server(model, flags, logs[0]) as (lasting, survivor):
        for log in logs[1:]:
            with server(model, flags, log) as (url, process):
                asyncio.run(until_the_kill([lasting, url], process.kill))
            figures["kills"] += 1
    faults += [text for log in logs if "Traceback" in (text := log.read_text())]
    if survivor.returncode:
        faults.append(f"the lasting server's status was {survivor.returncode}")
    if figures["most bytes"] > LIMIT_BYTES:
        faults.append(f"the folder held {figures['most bytes']:,} bytes, of {LIMIT_BYTES:,}")
    if not figures["tokens from the disk after a start"]:
        faults.append("nothing was restored from the disk")
    return figures, faults
