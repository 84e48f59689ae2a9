"""One rank of a run under an outside launcher. It takes the flags of `ds-finetune train`.

deepspeed launch/train.py --ds ds_configs/zero3.json --model gpt2-large --train-file talks.txt
torchrun --standalone --nproc-per-node 2 launch/train.py --model gpt2-large --train-file talks.txt
"""

from ds_finetune.cli.main import launched_main

if __name__ == "__main__":
    raise SystemExit(launched_main())
