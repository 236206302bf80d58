"""`ns.tune`: Ray Tune on a private Ray cluster. docs/tuning.md shows the processes."""
