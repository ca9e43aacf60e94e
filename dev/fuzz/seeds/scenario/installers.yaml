kind: EC2NodeClass
spec:
  userData: |
    [settings.kubernetes]
    cpu-manager-policy = "static"
---
kind: MachineConfig
spec: {config: {storage: {files: [{path: /kubelet, contents: {source: "data:,A=b"}}]}}}
