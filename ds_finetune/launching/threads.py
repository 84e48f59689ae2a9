"""Shares a node's cores among its ranks. Launchers give each rank either all of them or one."""

import os

from ds_finetune.planning.host import usable_cores


def threads_per_rank(num_local_ranks: int) -> int:
    stated = os.environ.get("OMP_NUM_THREADS", "")
    is_torchruns_default = stated == "1" and "TORCHELASTIC_RUN_ID" in os.environ and num_local_ranks > 1
    if stated.isdigit() and int(stated) > 0 and not is_torchruns_default:
        return int(stated)
    return max(1, usable_cores() // num_local_ranks)
