"""One rank's work."""

import os

# Before torch's first allocation. Huge pages take most of the cost out of mapping each large tensor afresh.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
