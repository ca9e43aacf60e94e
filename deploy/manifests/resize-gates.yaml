# Rendered from the Helm chart by `cargo xtask generate`.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: pinwarden-resize-gates
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/resize]
  variables:
    # The stored pod's gates, so that a resize cannot open its own.
    - name: gates
      expression: >-
        oldObject.metadata.?annotations[?'pinwarden.io/resize-gates'].orValue('')
        .split(',').map(gate, gate.trim()).filter(gate, gate != '')
  validations:
    - expression: size(variables.gates) == 0
      reason: Forbidden
      message: the pod has resize gates; remove them from its annotation pinwarden.io/resize-gates
      messageExpression: >-
        'the pod has resize gates: ' + variables.gates.join(', ') +
        '; remove them from its annotation pinwarden.io/resize-gates'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: pinwarden-resize-gates
  labels:
    app.kubernetes.io/name: pinwarden
    app.kubernetes.io/instance: "pinwarden"
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: pinwarden-resize-gates
  validationActions: [Deny]
