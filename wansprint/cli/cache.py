"""`wansprint cache`"""

from argparse import Namespace
from datetime import datetime

from ..compile import cache
from ..units import size_text
from .console import Console, Result


def run(args: Namespace, console: Console) -> Result:
    folder = cache.cache_folder()
    if args.action == "clear":
        sizes = cache.clear(timings=args.timings)
        text = f"Removed {len(sizes)} files, {size_text(sum(sizes))}, from {folder}."
        return Result({"folder": str(folder), "removed": len(sizes), "bytes": sum(sizes)}, text)
    stats, limit = cache.stored(), cache.size_limit()
    used = {path: datetime.fromtimestamp(stat.st_atime).astimezone() for path, stat in stats.items()}
    packages = [
        {"name": path.name, "bytes": stat.st_size, "last_used": used[path].isoformat(timespec="seconds")}
        for path, stat in stats.items()
    ]
    lines = [f"{used[path]:%Y-%m-%d %H:%M}  {size_text(stat.st_size):>9}  {path.name}" for path, stat in stats.items()]
    total = sum(stat.st_size for stat in stats.values())
    lines.append(f"{len(stats)} packages, {size_text(total)}, in {folder}. The limit is {size_text(limit)}.")
    return Result({"folder": str(folder), "packages": packages, "bytes": total, "limit": limit}, "\n".join(lines))
