batch: 4
generators: procedural
fingers: 2
crop: 32
widths: [4, 8, 8]
