"""The sizes from which each rewrite pays. Below them, its launches and its Python cost more than it saves.

Code reads them through this module each time, so that the tests can lower them for tiny models.
"""

from mpsfix.sizes import MIB

#: Logits with fewer entries than this, which is 32 MiB in float32, are left alone.
FEWEST_LOGITS = 8 * 2**20
#: With this many rows in a chunk of the loss, the product's arithmetic outweighs reading the head again.
MOST_ROWS_IN_A_CHUNK = 256
#: The gradient of a smaller tied embedding is not worth the extra launches.
SMALLEST_TIED_WEIGHT = 16 * MIB

#: Up to these lengths, attention's scores are no larger than a layer's other tensors.
SHORT_QUERIES, SHORT_KEYS = 128, 256
#: Attention runs in blocks once its scores reach the first size, if each layer keeps them until backward. If they are
#: only temporary, the second size applies.
SMALLEST_KEPT_SCORES, SMALLEST_PASSING_SCORES = 8 * MIB, 32 * MIB
#: From this size, a backward pass in blocks saves more by skipping what a causal mask hides than its launches cost.
SMALLEST_CAUSAL_SCORES = 12 * MIB
#: Attention's backward pass holds three blocks of up to this size at once.
LARGEST_BLOCK = 32 * MIB

#: A frozen linear layer's input must be this large to be worth a call into Python in the backward pass.
SMALLEST_FROZEN_INPUT = MIB
#: A layer's input must have this many entries to be worth a lean form.
FEWEST_LEAN_ENTRIES = 2**16

#: A recurrent layer's loop must have this many steps, and its input this many entries, to be worth Python's time.
FEWEST_SCAN_STEPS, FEWEST_SCAN_ENTRIES = 3, 2**17
#: From these sizes, running the loop twice with cheap slices still takes less time than stock's one pass.
FEWEST_RECOMPUTED_SCAN_STEPS, FEWEST_RECOMPUTED_SCAN_ENTRIES = 8, 2**20

#: A batch's padding must make up this many entries of a layer's input to be worth skipping.
FEWEST_PADDED_ENTRIES = 2**15
#: One more call of attention takes about as long as this many scores do, forward and backward.
SCORES_PER_CALL = 2**21
#: One more call of a recurrent layer's loop takes as long, in launches, as a row of this hidden size does on the GPU.
WIDTH_PER_MIXER_CALL = 1024
#: A batch with more positions than this spends little of its time on launches and on reading weights, and runs alone.
LARGEST_BATCH_TO_MERGE = 1024
