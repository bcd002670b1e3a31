"""The samples are shared out: no replica repeats the data of another, and none is lost.

Comparing gradients cannot show these faults, since one process that is fed the same batches would copy them.

batches      what the model is fed in the watched steps
shares       what the loaders deal to each rank in a whole epoch
epochs       the end of an epoch, and the next one
randomness   noise and augmentation that should differ between ranks or workers
"""
