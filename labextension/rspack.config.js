// The default ids are hashes that depend on where the checkout is, so no two builds would be equal.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
