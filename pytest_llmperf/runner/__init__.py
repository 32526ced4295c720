"""Starts workers, has their times judged, and starts more until each verdict is final. Start at `loop.py`.

The words that these files share:

    worker  A fresh pytest process that only measures.
    side    The new or the old code, with the environment that it runs in.
    crew    The workers that are alive together. A "seat" is a place in it, and siblings are its other workers.
    leader  The first worker of a side in a crew. Only the new side's leader has its reports replayed.
    spare   A worker that only imports, until it is known that there is room for it.
    room    How many workers fit in memory without disturbing each other.
    clash   A failure that siblings may have caused. The test then runs again with one worker at a time.
    case    One test, with all that its crews have measured so far.
"""
