"""Why a cell takes its time: a trace from torch.profiler, and counters from Nsight Compute."""
