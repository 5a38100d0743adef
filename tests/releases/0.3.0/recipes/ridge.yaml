batch: 4
ridge: {from_scratch: true}
