"""The kernels. Each takes its arguments, the number of one work item, and its thread's scratch memory.

Items write disjoint outputs, and no output's order of summation depends on how the work is cut into items.
"""
