"""All that we assume of vLLM. Each assumption is tried at start-up, and one that fails is named.

vLLM is imported only within functions, so that this package loads beside any version of it.
"""
