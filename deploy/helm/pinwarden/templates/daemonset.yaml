{{- $access := include "pinwarden.access" . -}}
{{- $nri := and (eq .Values.mode "manage") (not .Values.dryRun) -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "pinwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "pinwarden.labels" . | nindent 4 }}
  {{- if include "pinwarden.needsRelease" . }}
  annotations:
    pinwarden.io/needs-release: "true"
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "pinwarden.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: a node's state directory has one agent at a time.
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (include "pinwarden.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "pinwarden.name" . }}
      hostPID: true
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      enableServiceLinks: false
      {{- range $field := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- with include "pinwarden.affinity" . }}
      affinity:
        {{- . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "pinwarden.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ concat (list "run") (.Values.extraArgs | default list) | toJson }}
          env:
            - name: PINWARDEN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range $name, $value := include "pinwarden.settings" . | fromYaml }}
            {{- if $value }}
            - name: PINWARDEN_{{ $name }}
              value: {{ $value | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.listen.port }}
            {{- with include "pinwarden.queryPort" . }}
            - name: queries
              containerPort: {{ . }}
            {{- end }}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: {{ include "pinwarden.capabilities" . }}
            seccompProfile: {type: RuntimeDefault}
            # The default AppArmor and SELinux profiles hide the host's processes and files.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            - name: cgroups
              mountPath: /sys/fs/cgroup
              {{- if eq $access "observe" }}
              readOnly: true
              # On cgroup v1 each controller is a mount of its own.
              recursiveReadOnly: IfPossible
              {{- end }}
            - name: kubelet
              mountPath: {{ clean .Values.kubeletDir | quote }}
              readOnly: true
              # Otherwise this mount would keep other pods' volumes mounted after kubelet has unmounted them.
              mountPropagation: HostToContainer
            - name: log-links
              mountPath: /var/log/containers
              readOnly: true
            - name: state
              mountPath: /var/lib/pinwarden
            {{- if ne $access "observe" }}
            - name: systemd
              mountPath: /run/systemd
              readOnly: true
            {{- end }}
            {{- if $nri }}
            - name: nri
              mountPath: /var/run/nri
              readOnly: true
            {{- end }}
      volumes:
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # With no type, a wrong path lets the agent start, say which value to set, and raise the blindness alert.
        - name: kubelet
          hostPath: {path: {{ clean .Values.kubeletDir | quote }}}
        - name: log-links
          hostPath: {path: /var/log/containers}
        - name: state
          hostPath: {path: {{ clean .Values.stateDir | quote }}, type: DirectoryOrCreate}
        {{- if ne $access "observe" }}
        # The directory, because systemd replaces its socket when it re-executes.
        - name: systemd
          hostPath: {path: /run/systemd}
        {{- end }}
        {{- if $nri }}
        # The same holds for the runtime's. Where it has no NRI, the directory stays empty.
        - name: nri
          hostPath: {path: /var/run/nri, type: DirectoryOrCreate}
        {{- end }}
