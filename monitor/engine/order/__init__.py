"""Order from values: puts events whose stamps are close in the order that their digests prove.

`screen` picks the few namespaces that need it, and `arrange` has the steps from there.
"""
