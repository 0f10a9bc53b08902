"""Jobs: the parts that must touch Python objects. src/jobs decides everything else.

The public names are here, with the modules that stored results name. Each folder imports only from
those after it: run, process, warm, inputs, pickling, modules.
"""
