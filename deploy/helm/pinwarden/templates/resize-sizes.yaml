{{- /* An upgrade with --reuse-values has no `admissionPolicy`. */ -}}
{{- $wanted := and (eq .Values.mode "manage") (not .Values.dryRun) (ne (toString .Values.manage.admissionPolicy) "false") -}}
{{- if and $wanted (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) -}}
{{- $name := printf "%s-resize-sizes" (include "pinwarden.name" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/resize]
  variables:
    # [name, minimum, step] for each container that manage placed, from the stored pod's annotation.
    - name: sizes
      expression: >-
        oldObject.metadata.?annotations[?'pinwarden.io/sizes'].orValue('').split(',')
        .filter(entry, entry.matches('^[a-z0-9-]+=[0-9]{1,5}/[1-9][0-9]{0,2}$'))
        .map(entry, entry.replace('/', '=').split('='))
    # Only a request that changes, so that memory can always be resized.
    - name: changed
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).filter(new,
          new.?resources.?requests.?cpu.hasValue() &&
          !(oldObject.spec.containers + oldObject.spec.?initContainers.orValue([])).exists(old,
            old.name == new.name && old.?resources.?requests.?cpu.orValue('') == new.resources.requests.cpu))
    - name: refused
      expression: >-
        variables.sizes.filter(size, variables.changed.exists(new, new.name == size[0] && !(
          quantity(new.resources.requests.cpu).isInteger() &&
          quantity(new.resources.requests.cpu).asInteger() >= int(size[1]) &&
          quantity(new.resources.requests.cpu).asInteger() % int(size[2]) == 0)))
  validations:
    - expression: size(variables.refused) == 0
      reason: Forbidden
      message: a container with exclusive CPUs cannot have that size; see the pod's annotation pinwarden.io/sizes
      messageExpression: >-
        variables.refused.map(size, 'container ' + size[0] + ' has exclusive CPUs, and can have ' + size[1] + ', ' +
          string(int(size[1]) + int(size[2])) + ', ' + string(int(size[1]) + 2 * int(size[2])) + ' and so on').join('; ') +
        '; the annotation pinwarden.io/min-cpus sets the least'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
