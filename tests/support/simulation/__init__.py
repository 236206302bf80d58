"""A run's whole life without processes: the real rules of lifecycle/, carried out in a simulated world.

Each process is a generator, and wherever it yields, the others may act. In one simulated second every process takes
one turn, in a shuffled order. Start with world.py.

The files that stand in for runtime/, backends/ and client/ name the code that they follow, and must be kept in step.
"""
