import os
def thread_count(): return int(os.environ.get("NUMBA_NUM_THREADS",2))
