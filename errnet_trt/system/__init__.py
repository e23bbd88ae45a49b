"""Operating system and hardware access: the CUDA driver, the CPU, files, the cache, threads and progress output."""
