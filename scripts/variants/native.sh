# Every suite, on the device that BRIKI_DEVICE names, with the best kernels for this CPU.
