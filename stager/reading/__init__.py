"""Random access to a selection without downloading it first, for mounts and Python readers.

    opening -> index                      the files, in flat buffers that processes share
            -> reader -> ahead            decides what to fetch before it is asked for
                      -> blocks, checks   fetch it, keep it, and compare it with its checksum

An `Index` needs no event loop. A `Reader` belongs to one process and one loop: make a new one after
a fork. Any number of processes may use one cache folder at once.
"""
