"""`ns.fit`: a Lightning fit that can be saved between any two steps and resumed exactly."""
