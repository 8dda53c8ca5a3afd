"""Makes garbage collection cheaper in the interpreters that the tests start, which have tests/ on their path.

In a program that imports torch and does little else, collections take about a third of the time: many during
the imports, and several of the whole heap at exit. The release tests run without this file.
"""

import atexit
import gc

gc.set_threshold(10_000)
atexit.register(gc.freeze)
