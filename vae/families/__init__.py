"""The families of VAEs.

A family has a module that builds its graphs, such as `wan`, and one that recognises its files, such as `wan_files`.
`layout`, `family` and `latent_format` define what each family provides, and `registry` lists the families.

In the functions that build graphs, `x` is the number of a value in the graph, and value 0 is the input. A function that
appends layers returns the number of the value that they make, unless that is the graph's output.
"""
