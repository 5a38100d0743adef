batch: 6
embedding: 8
