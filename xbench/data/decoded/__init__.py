"""`data.cache_decoded_gb`: decoded images on disk, shared by all processes and runs of a host."""
