"""What is not particular to Wan: errors, files, devices and the cache folder."""
