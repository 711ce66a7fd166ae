"""The families of VAEs.

Each family has a folder, in which `graphs` builds its networks and `files` recognises its files.
`layout`, `family` and `latent_format` define what each family provides, and `registry` lists the families.

Three things go by the word: a `Family` is all that one folder recognises, `Layout.family` is the name that latent files
record for VAEs that take the same latents, and the command line's --family is a key of `registry.RELEASED`.

In the functions that build graphs, `x` is the number of a value in the graph, and value 0 is the input. A function that
appends layers returns the number of the value that they make, unless that is the graph's output.
"""
