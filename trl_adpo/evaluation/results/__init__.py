"""From each sample's records to the results: scores, intervals, flags, the gate and the verdict."""
