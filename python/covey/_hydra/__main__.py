"""A further rank of a job."""

from covey._hydra.ranks import repeat_call

if __name__ == "__main__":
    repeat_call()
