"""The node's copy of blobs, for mounts, Python readers and downloads alike.

`contents.Cache` is the way in. Any number of processes may use one cache at once, and may be killed
at any time. A `Cache` object belongs to the process that opened it. Each user has a private folder:

    files-2-UID/     2 is the format's version
        0/ ... 63/   the files, named by `keys`
        ledger       how many bytes are in use
        runs/        a locked file for each run that has the cache open
        views/       the folders that filled mounts show
"""
