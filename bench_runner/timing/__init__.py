"""Times a benchmark, alone and paired with its baseline, and gives the verdict."""
