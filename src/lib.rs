//! Safe, fast RDMA verbs for InfiniBand, RoCE, AWS EFA and Intel Gaudi.
