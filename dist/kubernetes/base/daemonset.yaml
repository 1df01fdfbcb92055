apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: overbook
spec:
  template:
    spec:
      hostPID: true
      # It never talks to the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      # It is what relieves a node that is short of memory.
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: node.kubernetes.io/memory-pressure
          operator: Exists
      containers:
        - name: overbook
          image: localhost/overbook:dev
          imagePullPolicy: IfNotPresent
          # Only a privileged container starts in the node's cgroup namespace.
          command: [nsenter, --cgroup=/proc/1/ns/cgroup, overbook]
          args: [run, --config, /etc/overbook/config.toml]
          ports:
            - name: metrics
              containerPort: 9877
          # The page is an error unless the daemon's loop answers.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 15
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # SYS_PTRACE reads a VM's page tables, and SYS_NICE pages it out. SYS_ADMIN enters the
              # namespace, and shows page frames. DAC_OVERRIDE opens other users' files in /proc.
              add: [SYS_PTRACE, SYS_NICE, SYS_ADMIN, DAC_OVERRIDE]
            seccompProfile: {type: RuntimeDefault}
            # The default profiles keep a container from reading other pods' processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: config, mountPath: /etc/overbook, readOnly: true}
            - {name: state, mountPath: /var/lib/overbook}
            - {name: run, mountPath: /run/overbook}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
      volumes:
        - name: config
          configMap: {name: overbook}
        # The undo journal must outlast the pod. The lock there keeps a second daemon off the node.
        - name: state
          hostPath: {path: /var/lib/overbook, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/overbook, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
