apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollwatch-worker
spec:
  # Up to one for each partition of the events topic.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: rollwatch
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rollwatch
        app.kubernetes.io/component: worker
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would be ROLLWATCH_* variables
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: rollwatch
          args: [worker, --listen, "0.0.0.0:9464"]
          env:
            - name: ROLLWATCH_CONFIG
              value: /etc/rollwatch/rollwatch.toml
            - name: ROLLWATCH_KAFKA_OPTION_SASL_PASSWORD
              valueFrom:
                secretKeyRef: {name: rollwatch, key: kafka-password}
            - name: ROLLWATCH_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: rollwatch, key: redis-password}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/rollwatch, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: rollwatch}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rollwatch-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: rollwatch
      app.kubernetes.io/component: worker
