"""The CPUs that this thread had before the extension loaded. Under OMP_PROC_BIND, loading it leaves only one."""

import os

BEFORE_IMPORT = os.sched_getaffinity(0)
