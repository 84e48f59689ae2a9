"""`python -m ds_finetune.rank` is `launch/train.py`, for an installation that has no clone."""

from ds_finetune.cli.main import launched_main

if __name__ == "__main__":
    raise SystemExit(launched_main())
