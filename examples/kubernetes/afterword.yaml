apiVersion: apps/v1
kind: Deployment
metadata:
  name: afterword
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: afterword }
  template:
    metadata:
      labels: { app: afterword }
    spec:
      automountServiceAccountToken: false
      # After SIGTERM, an instance may take `limits.request-time` plus five seconds.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: migrate
          image: afterword
          args: [migrate]
          env:
            - { name: AFTERWORD_CONFIG, value: /etc/afterword/afterword.toml }
            - { name: AFTERWORD_LOG_FORMAT, value: json }
          volumeMounts:
            - { name: configuration, mountPath: /etc/afterword, readOnly: true }
            - { name: secrets, mountPath: /etc/afterword-secrets, readOnly: true }
            - { name: temporary, mountPath: /tmp }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        - name: afterword
          image: afterword
          args: [serve]
          env:
            - { name: AFTERWORD_CONFIG, value: /etc/afterword/afterword.toml }
            - { name: AFTERWORD_LOG_FORMAT, value: json }
          ports:
            - { name: api, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          # An instance listens only once it has read the database's schema.
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          # A stalled sink or a lost slot must not take the API out of the Service. Alert on those instead.
          readinessProbe:
            httpGet: { path: "/readyz?for=api", port: metrics }
            timeoutSeconds: 5
          volumeMounts:
            - { name: configuration, mountPath: /etc/afterword, readOnly: true }
            - { name: secrets, mountPath: /etc/afterword-secrets, readOnly: true }
            - { name: temporary, mountPath: /tmp }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      volumes:
        - name: configuration
          configMap: { name: afterword }
        - name: secrets
          secret: { secretName: afterword, defaultMode: 0440 }
        # It outlives a container, so after a crash the next one takes over the shards at once.
        - name: temporary
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: afterword
spec:
  selector: { app: afterword }
  ports:
    - { name: api, port: 80, targetPort: api }
