import os


def is_worth_compiling(kernel, runs_once):
    return os.environ.get("NUMPY") != "1"
