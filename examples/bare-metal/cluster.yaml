# Four Gaudi hosts as they were delivered: addresses, a password and Docker.
hostfile: hostfile
prepare:
  trust: true  # a shared SSH key, as MINT makes; Muster itself needs none
  hugepages: 15000
  governor: performance
  memlock: unlimited
  compose: true
  sync: [{src: /data/datasets, dest: ~/datasets}]
  images: [registry.example.org/gaudi/pytorch:2.6]
