"""Large tensors and arrays, which travel as files beside the runs."""
