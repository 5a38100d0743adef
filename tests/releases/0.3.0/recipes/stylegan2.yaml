batch: 4
arch: stylegan2
w_id: 0
stylegan2: {reduction: 2, size: 24, channels: [4, 4, 4, 4]}
init: stylegan2-start
