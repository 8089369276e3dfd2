def write_histograms(run, entry, instrument):
    return 0
