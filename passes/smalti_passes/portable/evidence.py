def source_for(departure, survey):
    return None
