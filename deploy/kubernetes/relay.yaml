apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollwatch-relay
spec:
  # One serves each destination, and the other stands by.
  replicas: 2
  # A relay that is stuck on a destination's old settings must go before a new one can join.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: rollwatch
      app.kubernetes.io/component: relay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rollwatch
        app.kubernetes.io/component: relay
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9465"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would be ROLLWATCH_* variables
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: relay
          image: rollwatch
          args: [relay, --listen, "0.0.0.0:9465"]
          env:
            - name: ROLLWATCH_CONFIG
              value: /etc/rollwatch/rollwatch.toml
            - name: ROLLWATCH_KAFKA_OPTION_SASL_PASSWORD
              valueFrom:
                secretKeyRef: {name: rollwatch, key: kafka-password}
          ports:
            - {name: http, containerPort: 9465}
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
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/rollwatch, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: destinations, mountPath: /run/secrets/destinations, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: rollwatch}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
        - name: destinations
          secret: {secretName: rollwatch-destinations, optional: true}
