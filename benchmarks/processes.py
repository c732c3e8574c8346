"""Times a whole `steadyrl` process."""

import os
import statistics
import subprocess
import sys
import time


def timed(*arguments: str, repeats: int = 3) -> str:
    seconds, peak_kb = [], 0
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "steadyrl", *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if (code := os.waitstatus_to_exitcode(status)) > 1:
            sys.exit(code)
        seconds.append(time.perf_counter() - start)
        peak_kb = max(peak_kb, usage.ru_maxrss)
    return f"{statistics.median(seconds):.2f} s, {peak_kb / 1000:.0f} MB"


if __name__ == "__main__":
    print(timed(*sys.argv[1:], repeats=5))
